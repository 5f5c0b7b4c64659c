"""The data model: `Schema`, `GraphData` and `Examples`, and how tables are encoded into them."""
