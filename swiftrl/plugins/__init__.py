"""Running the files of --external_plugins, and the `swift.*` import names that ms-swift's plugins use."""
