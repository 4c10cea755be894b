def lower(build, prepare): raise NotImplementedError
