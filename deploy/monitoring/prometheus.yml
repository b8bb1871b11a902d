global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  # Each router gives its own metrics and its workers'. With an API key, add
  # `authorization: {credentials_file: FILE}`.
  - job_name: baton
    static_configs:
      - targets: ["127.0.0.1:30001"]
