object_storage:
  bucket:
    type: FILESYSTEM
    config:
      directory: ./data

# Parca keeps a target's labels and drops those of samples. So each stack starts with a frame for its VM and one for
# its process: filter by those as by any function, and label each target with what else you query by.
scrape_configs:
  - job_name: beamsight
    scrape_interval: 10s
    static_configs:
      - targets: ["127.0.0.1:7071"]
        labels:
          host: localhost
    # Only the CPU profile is served.
    profiling_config:
      pprof_config:
        memory: { enabled: false }
        block: { enabled: false }
        goroutine: { enabled: false }
        mutex: { enabled: false }
