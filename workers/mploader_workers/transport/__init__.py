"""Moving bytes between two processes of one machine: rings, leases and a socket."""
