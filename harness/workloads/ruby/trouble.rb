# frozen_string_literal: true

# Threads that serve requests, with the trouble that the argument names. The thread at fault is called `culprit`.
module Trouble
  def self.repeat(name, &step)
    Thread.new { loop(&step) }.name = name
  end

  def self.render(count)
    index = 0
    index += 1 while index < count
  end

  def self.allocate
    Array.new(20) { 'x' * 100_000 }
  end

  def self.run(kind)
    case kind
    when 'healthy' then 4.times { repeat('request') { render(5000).then { sleep 0.01 } } }
    when 'lock'
      4.times { repeat('request') { render(5000).then { sleep 0.01 } } }
      repeat('culprit') { render(1_000_000) }
    when 'collections'
      @kept = Array.new(500_000) { Object.new }
      repeat('culprit') { allocate.then { GC.start } }
    when 'busy' then repeat('culprit') { render(1_000_000) }
    end
    Driver.ready
  end
end
