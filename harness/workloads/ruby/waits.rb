# frozen_string_literal: true

# Threads that wait for the GVL, and threads that only look as if they might.
module Waits
  def self.named(name, &block)
    Thread.new(&block).tap { |thread| thread.name = name }
  end

  # It is woken after 1 ms, and then waits for the rest of the hog's time slice of 100 ms.
  def self.napping
    sleep 0.001 while true
  end

  # It is woken as soon as it waits. From Ruby 3.3 its native thread sleeps on until it has the GVL.
  def self.popping(queue)
    queue.pop while true
  end

  def self.sleeping
    sleep 1000
  end

  def self.hogging(queue)
    (queue << 1 if queue.empty?) while true
  end

  def self.short
    sleep 0.02
  end

  def self.long
    sleep 0.06
  end

  # From Ruby 3.3 this Ractor's thread is an M:N thread, which has no native thread while it waits.
  def self.in_a_ractor
    Ractor.new do
      while true
        Waits.short
        Waits.long
      end
    end
  end

  def self.run
    queue = Queue.new
    in_a_ractor if defined?(Ractor)
    waiting = [named('sleeper') { sleeping }, named('popper') { popping(queue) }, named('napper') { napping }]
    sleep 0.01 until waiting.all?(&:stop?)
    Driver.ready
    named('hog') { hogging(queue) }
  end
end
