AllCops:
  TargetRubyVersion: 2.6
  NewCops: disable
  SuggestExtensions: false

# `while true` adds no frame, where `loop` would.
Lint/LiteralAsCondition:
  Enabled: false

# The awkward stack needs a method of a single object.
Lint/NestedMethodDefinition:
  Exclude: ['**/awkward.rb']
