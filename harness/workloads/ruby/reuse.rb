# frozen_string_literal: true

# A template that is evaluated again and again under one name, so that each takes the addresses of an earlier one.
# Only its lines differ. It calls `mark_N` from line 100 * N, which tells a wrong line.
module Reuse
  (1..8).each { |number| module_eval("def self.mark_#{number}; Reuse.work; end", __FILE__, __LINE__) }

  def self.work
    stop = Driver.cpu_time + 0.005
    nil while Driver.cpu_time < stop
  end

  FILLER = "@count = @count.to_i + 1\n" * 30

  # Ways to put the call on its line. Each gives the text and its first line.
  WAYS = [
    ->(call, line) { [call, line] },
    ->(call, line) { ["#{"\n" * (line - 1)}#{call}", 1] },
    ->(call, line) { ["#{FILLER}#{"\n" * (line - 31)}#{call}#{"\n" * (900 - line)}nil", 1] }
  ].freeze

  def self.run
    random = Random.new(1)
    Driver.ready
    while true
      number = random.rand(1..8)
      text, first_line = WAYS.sample(random: random).call("[0].each { mark_#{number} }", 100 * number)
      eval(text, nil, 'page.erb', first_line)
      GC.start(full_mark: false)
    end
  end
end
