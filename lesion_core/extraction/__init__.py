"""From images to stored results: the plan, and the shards that carry it out."""
