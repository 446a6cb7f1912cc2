scrape_configs:
  - job_name: beamsight
    static_configs:
      - targets: ["127.0.0.1:7071"]
