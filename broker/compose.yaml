# With fleet.toml in this folder, and keys from `edgenet broker init fleet.toml --out keys --at /etc/edgenet/broker`:
#     mkdir -p state; OWNER=$(id -u) NODE=cam1 docker compose up -d
# On the other boards, start only `agent`. A stream's variables go in a file named secrets.
x-common: &common
  network_mode: host
  restart: unless-stopped
  user: "${OWNER:?the user id that owns keys}"

x-edgenet: &edgenet
  <<: *common
  build: { context: .., dockerfile: broker/Dockerfile }

services:
  broker:
    <<: *common
    image: eclipse-mosquitto:2
    command: [mosquitto, -c, /etc/edgenet/mosquitto.conf]
    volumes:
      - ./keys/mosquitto.conf:/etc/edgenet/mosquitto.conf:ro
      - ./keys/broker:/etc/edgenet/broker

  agent:
    <<: *edgenet
    command: [agent, /etc/edgenet/fleet.toml, --node, "${NODE:?this board's node}"]
    # Without `raw`, which needs Compose 2.30, a $ or a quote in a password would be interpreted.
    env_file: [{ path: secrets, required: false, format: raw }]
    stop_grace_period: 20s
    volumes:
      - ./fleet.toml:/etc/edgenet/fleet.toml:ro
      - ./keys/identities/${NODE}:/etc/edgenet/identity:ro
      - ./state:/state

  dashboard:
    <<: *edgenet
    command: [dashboard, /etc/edgenet/fleet.toml]
    volumes:
      - ./fleet.toml:/etc/edgenet/fleet.toml:ro
      - ./keys/identities/operator:/etc/edgenet/identity:ro
