"""Loading and launching: the only code that uses the driver, and only when it is asked to."""
