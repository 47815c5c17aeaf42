"""A seeded campaign of faults against real jobs. docs/fault-campaign.md describes the method."""
