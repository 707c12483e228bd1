"""The back ends. Each implements `protocol.Pool`."""
