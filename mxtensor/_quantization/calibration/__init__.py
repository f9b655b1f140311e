"""Conversion that learns from data: GPTQ, static activation scales and size budgets. Imported on first use."""
