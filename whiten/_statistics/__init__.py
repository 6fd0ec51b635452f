"""Where a layer's statistics come from, and how they are kept."""
