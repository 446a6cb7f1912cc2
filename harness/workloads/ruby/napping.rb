# frozen_string_literal: true

# Works and sleeps by turns, so that it gives samples both on and off the CPU.
module Napping
  def self.run
    Driver.ready
    while true
      work
      nap
    end
  end

  def self.work
    start = Driver.cpu_time
    nil while Driver.cpu_time - start < 0.005
  end

  def self.nap
    sleep 0.002
  end
end
