// It hides the library's own, whose PTX no host compiler takes. builtins.h has these functions.
#pragma once
