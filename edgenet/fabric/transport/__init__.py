"""MQTT: connections to brokers, and starting one. The only part of edgenet that imports paho or amqtt."""
