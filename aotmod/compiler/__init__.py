"""Makes plans and builds. Imported only on a real miss, since torch's compiler takes seconds to import."""
