# frozen_string_literal: true

# Works under this many frames, each of another method.
module Tower
  def self.run(frames, work)
    levels = Integer(frames) - caller_locations(0).size - 1
    levels.times do |level|
      callee = level == levels - 1 ? work : "level_#{level + 1}"
      module_eval("def self.level_#{level}; #{callee}; end", __FILE__, __LINE__)
    end
    Driver.ready
    level_0
  end

  def self.computing
    number = 0
    number = (number + 1) % 1000 while true
  end

  # There is a collection between any two samples.
  def self.allocating
    @kept = [[], {}] while true
  end
end
