# frozen_string_literal: true

# Compiled code that loops without calling leaves its pc at the last call, which is on another line.
module Lines
  def self.run
    100.times { looping(10) }
    Driver.ready
    looping(100_000) while true
  end

  def self.looping(count)
    index = Math.log(1).to_i
    index += 1 while index < count
  end
end
