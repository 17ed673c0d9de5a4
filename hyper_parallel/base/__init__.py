"""What every layer shares: errors, element types, containers and the interface to a framework."""
