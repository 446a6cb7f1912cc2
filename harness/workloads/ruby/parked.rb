# frozen_string_literal: true

# Threads that wait in different ways, and one that runs. It prints each one's address, name, status and backtrace.
module Parked
  def self.sleeping
    sleep 1000
  end

  def self.popping
    Queue.new.pop
  end

  def self.in_a_fiber
    Fiber.new { popping }.resume
  end

  def self.reading
    ends = IO.pipe
    ends.first.sysread(1)
  end

  def self.spinning
    nil while true
  end

  def self.run(*ways)
    threads = ways.map { |way| Thread.new { __send__(way) }.tap { |thread| thread.name = way } }
    sleep 0.01 until threads.all? { |thread| thread.backtrace.size > 1 && (thread.stop? || thread.name == 'spinning') }
    lines = threads.map do |thread|
      frames = thread.backtrace_locations.map { |it| "#{it.label}\t#{it.path}\t#{it.lineno}" }
      [thread.inspect[/0x\h+/], thread.name, thread.inspect[/(\w+)>\z/, 1], *frames].join('|')
    end
    Driver.ready(*lines)
  end
end
