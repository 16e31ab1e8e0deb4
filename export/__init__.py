"""From a checkpoint to engine files: `export.pipeline.export_model`, and `export.build.build` without torch."""
