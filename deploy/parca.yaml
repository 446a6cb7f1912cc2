object_storage:
  bucket:
    type: FILESYSTEM
    config:
      directory: ./data

scrape_configs:
  - job_name: beamsight
    scrape_interval: 10s
    static_configs:
      - targets: ["127.0.0.1:7071"]
    # Only the CPU profile is served.
    profiling_config:
      pprof_config:
        memory: { enabled: false }
        block: { enabled: false }
        goroutine: { enabled: false }
        mutex: { enabled: false }
