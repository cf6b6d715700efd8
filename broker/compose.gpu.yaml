# Gives the agent a Jetson's GPU and a V4L2 camera. BASE is an image for this JetPack, 6 or later, that has onnxruntime-gpu:
#     BASE=... VIDEO=$(getent group video | cut -d: -f3) RENDER=$(getent group render | cut -d: -f3) \
#     OWNER=$(id -u) NODE=cam1 docker compose -f compose.yaml -f compose.gpu.yaml up -d agent
services:
  agent:
    build:
      args: { BASE: "${BASE:?an image with onnxruntime-gpu}" }
    command: [agent, /etc/edgenet/fleet.toml, --node, "${NODE}", --set, "nodes.${NODE}.python=python3"]
    runtime: nvidia
    environment: { NVIDIA_VISIBLE_DEVICES: all, NVIDIA_DRIVER_CAPABILITIES: all }
    # By number, since the image's own groups may have others.
    group_add: ["${VIDEO:?the id of the group video}", "${RENDER:?the id of the group render}"]
    # On a board with no camera, set CAMERA=/dev/null.
    devices: ["${CAMERA:-/dev/video0}"]
