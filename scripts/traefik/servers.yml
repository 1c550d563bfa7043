# List each server twice, once for each port. Traefik takes up a change while it runs.
# Servers take turns. `strategy: p2c` would send every retry to a dead one, since that has the fewest open calls.
http:
  services:
    grpc:
      loadBalancer:
        servers:
          - url: h2c://10.0.0.1:50051
          - url: h2c://10.0.0.2:50051
        # A server's --drain-delay-seconds must be above the interval plus the timeout.
        healthCheck: &health
          mode: grpc
          scheme: h2c
          port: 50051
          interval: 1s
          timeout: 3s
    http:
      loadBalancer:
        servers:
          - url: http://10.0.0.1:8000
          - url: http://10.0.0.2:8000
        healthCheck: *health

  routers:
    grpc:
      entryPoints: [grpc]
      rule: PathPrefix(`/`)
      middlewares: [retry]
      service: grpc
    http:
      entryPoints: [http]
      rule: PathPrefix(`/`)
      middlewares: [retry]
      service: http

  middlewares:
    # For a server that has died since its last check. A request that has reached a server is never sent again.
    retry:
      retry:
        attempts: 10
