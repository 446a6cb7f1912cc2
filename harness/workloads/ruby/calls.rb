# frozen_string_literal: true

# A call tree that changes every few nanoseconds. Each method has one caller, so a frame from a moment ago shows.
class Calls
  LIST = [1, 2, 3].freeze

  module Helper
    def self.single(number)
      number * 3 + 1
    end
  end

  def self.run
    calls = new
    calls.round(1)
    Driver.ready
    number = 0
    calls.round(number = (number * 5 + 1) % 64) while true
  end

  def round(number)
    left(number)
    right(number)
    middle(number) if number.odd?
  end

  def left(number)
    left_inner(number) + 1
  end

  def left_inner(number)
    left_leaf(number, 1) + left_leaf(number, 2)
  end

  def left_leaf(number, other, optional = 3)
    number * other + optional
  end

  def right(number)
    yielding { |each| right_leaf(each + number) }
    LIST.each { |each| each_leaf(each) }
  end

  def yielding
    yield 1
    yield 2
  end

  def right_leaf(number)
    number + number
  end

  def each_leaf(number)
    Math.sqrt(number)
  end

  def middle(number)
    by_block(number)
    catch(:out) { thrower(number) }
  end

  define_method(:by_block) { |number| Helper.single(number) }

  def thrower(number)
    throw :out, number
  end
end
