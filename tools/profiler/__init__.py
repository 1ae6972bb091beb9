"""`wan_sp.profile`: where each rank's time goes."""
