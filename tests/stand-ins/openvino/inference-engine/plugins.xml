<ie/>
