"""Picture files as a viewer shows them. Everything that reads one comes here. Only film frames and HDR need PyAV."""
