"""From a failure to a stand-alone script that shows it."""
