# frozen_string_literal: true

# Code that is defined, run, freed and compacted away. Generations are alike but for their number, so each
# takes the addresses of an earlier one. Generation N always runs under `as_` and N % 7, which tells a wrong name.
module Churn
  7.times { |index| module_eval("def self.as_#{index}(code, path); eval(code, TOPLEVEL_BINDING.dup, path); end", __FILE__, __LINE__) }

  def self.source(number)
    <<~RUBY
      class Gen#{number}
        def work_#{number}
          same
        end

        def same
          [0].each do
            Churn.compact if #{number}.0 % 4 == 0
            stop = Driver.cpu_time + 0.01
            nil while Driver.cpu_time < stop
          end
        end

        new.work_#{number}
      end
    RUBY
  end

  def self.compact
    return unless GC.respond_to?(:compact)
    return GC.compact if RUBY_VERSION < '3.2'

    # This moves every object that can be moved.
    GC.verify_compaction_references(expand_heap: true, toward: :empty)
  end

  def self.run
    Driver.ready
    (10_000..).each do |number|
      __send__("as_#{number % 7}", source(number), "gen_#{number}.rb")
      Object.__send__(:remove_const, "Gen#{number}")
      GC.start
    end
  end
end
