# frozen_string_literal: true

# Reads lines such as `deep 1024`, and runs `Deep.run("1024")` on the main thread in place of the last workload.
# An empty line only ends that.
module Driver
  Stop = Class.new(StandardError)
  REQUESTS = Queue.new

  # What a workload calls once it has started, with lines for the harness.
  def self.ready(*lines)
    $stdout.puts(*lines, 'ready')
    $stdout.flush
  end

  def self.cpu_time
    Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID)
  end

  def self.serve
    name, *arguments = REQUESTS.pop.split
    name ? require_relative(name) : ready
    Object.const_get(name.capitalize).run(*arguments) if name
    sleep
  rescue Stop
    (Thread.list - [Thread.main, READER]).each { |thread| thread.kill.join }
  end

  REQUESTS << ''
  READER = Thread.new do
    while (line = $stdin.gets)
      Thread.main.raise(Stop)
      Thread.pass until REQUESTS.num_waiting == 1
      REQUESTS << line
    end
    exit!
  end
  READER.name = 'reader'
end

Thread.abort_on_exception = true
Driver.serve while true
