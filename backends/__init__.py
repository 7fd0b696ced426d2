"""The adapters that ship with moespec. Each registers as a vendor's would."""
