"""MosaicML's MDS format: an `index.json`, and the shards that it lists."""

INDEX = "index.json"
