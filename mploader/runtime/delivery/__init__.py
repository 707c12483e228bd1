"""Handing a pipeline's elements to the consumer, whoever has made them."""
