# frozen_string_literal: true

# Threads whose elapsed time is known: in I/O, in sleeps, at work, and waiting for the GVL. An idle pool stands by.
module Elapsed
  def self.named(name, &block)
    Thread.new(&block).tap { |thread| thread.name = name }
  end

  def self.now
    Process.clock_gettime(Process::CLOCK_MONOTONIC)
  end

  def self.reading(pipe)
    pipe.read(1)
  end

  def self.checking_out(connections)
    connections.pop
  end

  def self.computing(finish)
    index = 0
    index += 1 while index % 10_000 != 0 || now < finish
  end

  def self.parked(depth)
    depth.zero? ? Fiber.yield : parked(depth - 1)
  end

  def self.resuming
    Fiber.new { sleep }.resume
  end

  # Three fibers are parked, and one has ended. The thread's first fiber is parked too, while a fifth sleeps.
  def self.fibers
    thread = named('fibers') do
      kept = [1, 2, 2].map { |depth| Fiber.new { parked(depth) }.tap(&:resume) }
      kept << Fiber.new {}.tap(&:resume)
      resuming
    end
    sleep 0.01 until thread.stop?
    Driver.ready
  end

  # Prints the CPU time of each of two threads that share the GVL.
  def self.run(seconds = nil)
    return fibers unless seconds

    pipe = IO.pipe
    queue = Queue.new
    idle = [named('io') { reading(pipe[0]) }, named('request') { checking_out(queue) }, named('pool') { loop { queue.pop } }]
    # It ends early, and its object stays.
    idle << named('brief') { sleep 0.3 }
    finish = now + Float(seconds)
    busy = %w[first second].map { |name| named(name) { computing(finish).then { Driver.cpu_time } } }
    times = busy.map(&:value)
    idle.each(&:kill)
    Driver.ready(*times)
  end
end
