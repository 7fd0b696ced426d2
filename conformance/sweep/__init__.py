"""One real model's MoE layer, swept through token counts. docs/real-models.md describes it."""
