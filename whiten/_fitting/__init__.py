"""What a `Whitener` is made of: reading data, adding it up, solving, and storing."""
