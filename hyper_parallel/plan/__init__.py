"""Pure planning: from a source and a target layout to the steps, routes and bytes of the move."""
