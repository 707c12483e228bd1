"""Running a plan: sessions, the driver, scheduling, recovery, and delivery to the consumer."""
