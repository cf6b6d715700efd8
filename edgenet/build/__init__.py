"""Makes bundles: exits, training and export. The only part of edgenet that imports torch."""
