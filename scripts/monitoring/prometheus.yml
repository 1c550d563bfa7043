# A Prometheus for one server on this machine. docs/monitoring.md has the changes for TLS.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: jaxserve # the alerts know the job by this name
    static_configs:
      - targets: ["127.0.0.1:8000"]
