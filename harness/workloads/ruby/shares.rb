# frozen_string_literal: true

# Runs to its end, and prints the CPU time that each part took by its own clock.
module Shares
  # Steps are short, so that a Ractor's move to another native thread loses little.
  def self.for_seconds(wanted)
    total = 0
    while total < wanted
      before = Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID)
      index = 0
      index += 1 while index < 20_000
      total += (Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID) - before).clamp(0, 0.01)
    end
    total
  end

  def self.light(seconds)
    for_seconds(seconds)
  end

  def self.heavy(seconds)
    for_seconds(3 * seconds)
  end

  # The kernel makes the bytes while the GVL is free.
  def self.outside_the_gvl(seconds)
    start = Driver.cpu_time
    buffer = String.new(capacity: 16 << 20)
    File.open('/dev/urandom') { |file| file.sysread(16 << 20, buffer) while Driver.cpu_time - start < seconds }
    Driver.cpu_time - start
  end

  def self.named(name)
    Thread.new do
      Thread.current.name = name
      yield
    end
  end

  def self.threads(seconds)
    [named('holds the GVL; a long näme') { heavy(seconds) }, named('free') { outside_the_gvl(seconds) }].map(&:value)
  end

  def self.ractors(seconds)
    both = [Ractor.new(seconds) { |own| Shares.heavy(own) }, Ractor.new(seconds) { |own| Shares.light(own) }]
    both.map { |ractor| ractor.respond_to?(:value) ? ractor.value : ractor.take }
  end

  def self.litter(seconds)
    start = Driver.cpu_time
    2000.times { 'x' * 100 } while Driver.cpu_time - start < seconds
    seconds
  end

  # `light` allocates nothing, and runs on while the other Ractor sweeps.
  def self.garbage_in_a_ractor(seconds)
    ractor = Ractor.new(seconds) { |own| Shares.litter(3 * own) }
    [light(seconds), ractor.respond_to?(:value) ? ractor.value : ractor.take]
  end

  def self.allocate(kept)
    20_000.times { |index| kept[index % 5000] = [index.to_s, {}] }
  end

  # The other thread is outside the GVL during many collections, none of which is its own.
  def self.garbage(seconds)
    named('free') { outside_the_gvl(seconds / 4) }.then { |thread| allocate([]) while thread.alive? }
    collecting(seconds)
  end

  def self.collecting(seconds)
    clock = -> { GC.respond_to?(:total_time) ? GC.total_time / 1e9 : Float::NAN }
    start = [clock.call, Driver.cpu_time]
    kept = []
    allocate(kept) while Driver.cpu_time - start[1] < 3 * seconds
    [clock.call - start[0], Driver.cpu_time - start[1]]
  end

  def self.run(part, seconds)
    Driver.ready(*__send__(part, Float(seconds)))
  end
end
