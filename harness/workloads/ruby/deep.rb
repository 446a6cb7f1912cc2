# frozen_string_literal: true

# Spins under exactly this many frames: `run`, then `down`, `through` and a block by turns, and `bottom`.
module Deep
  def self.run(frames)
    down(Integer(frames) - caller_locations(0).size)
  end

  def self.down(left)
    return bottom if left == 2
    return down(left - 1) if left < 5

    through { down(left - 3) }
  end

  def self.through
    yield
  end

  def self.bottom
    Driver.ready
    nil while true
  end
end
