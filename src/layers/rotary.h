/* The table of angles behind rotary positions. */
#pragma once

#include "compute/device.h"

/* Fills `angles` [positions, head_dim], on the device, for the `rotate` operation. */
void rotary_fill(device *dev, tensor angles, double theta);
