# frozen_string_literal: true

# A stack with every kind of frame. It prints its own backtrace, and then spins on the line that took it.
module Awkward
  module Included
    def from_mixin
      'svar' =~ /var/
      Awkward.on_module(self)
    end
  end

  module Prepended
    def wrapped
      super
      :after
    end
  end

  module Extended
    def from_extend(cart)
      cart.another_name
    end
  end

  class Base
    def inherited_method
      [1].each_with_index do
        { a: 1 }.each_pair { 2.times { tap { rescuing } } }
      end
    end
  end

  class Größe < Base
    include Included
    prepend Prepended
    extend Extended

    def wrapped
      from_mixin
    end

    def self.on_class(cart)
      from_extend(cart)
    end

    def original_name
      defined_by_block
    end
    alias another_name original_name

    define_method(:defined_by_block) { tap { __send__(:inherited_method) } }

    def rescuing
      raise ArgumentError
    rescue ArgumentError
      ensuring
    end

    def ensuring
      raise ArgumentError
    ensure
      evaluating
    end

    def evaluating
      eval("\n\n[1].map { instance_eval { method(:missing).call } }", binding, 'evaluated.erb', 7)
    end

    def respond_to_missing?(*)
      true
    end

    def method_missing(*)
      plain = Object.new
      def plain.on_object(cart)
        Class.new { def on_anonymous(cart); cart.long; end }.new.on_anonymous(cart)
      end
      plain.on_object(self)
    end

    # The call is in the second block of the index of lines.
    class_eval("def long\n#{"@count = @count.to_i + 1\n" * 300}計算する\nend", 'a folder/lång.rb', 1)

    def 計算する
      Driver.ready(*caller_locations(0).map { |it| "#{it.label}\t#{it.path}\t#{it.lineno}" }); nil while true
    end
  end

  def self.on_module(cart)
    Größe.on_class(cart)
  end

  def self.run(place)
    case place
    when 'main' then Größe.new.wrapped
    when 'thread' then Thread.new { Größe.new.wrapped }
    when 'fiber' then Thread.new { Fiber.new { Größe.new.wrapped }.resume }
    end
  end
end
