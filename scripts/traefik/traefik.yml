# Traefik 3 in front of several servers, which servers.yml lists. From this folder: traefik --configFile=traefik.yml
global:
  checkNewVersion: false
  sendAnonymousUsage: false

entryPoints:
  grpc:
    address: ":50051"
  http:
    address: ":8000"

providers:
  file:
    filename: servers.yml
    watch: true
