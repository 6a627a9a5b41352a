"""All jaxpr analysis: a model becomes windows and stages, an optimizer per-leaf programs."""
