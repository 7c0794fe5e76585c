"""The check of SASS for sums that are touched while their wgmma runs."""

from absl.testing import absltest, parameterized

from tests import hazards

PRODUCT = "HGMMA.64x16x16.F32.BF16 R24, gdesc[UR4], R24, gsb0"
READ = "F2FP.BF16.F32.PACK_AB R4, R31, R30"
AGAIN = "@P0 BRA `(.L_x_0)"


def wait(left):
    return f"WARPGROUP.DEPBAR.LE gsb0, {left:#x}"


class HazardsTest(parameterized.TestCase):
    @parameterized.parameters(
        ((PRODUCT, wait(0), READ), []),
        ((PRODUCT, "FADD R4, R32, R23", wait(0)), []),
        ((PRODUCT, READ, wait(0)), [READ]),
        ((PRODUCT, wait(1), AGAIN, READ, wait(0)), [READ]),
        ((PRODUCT, wait(1), AGAIN, wait(0), READ), []),
        ((READ, PRODUCT, AGAIN, wait(0)), [READ]),
    )
    def test_a_read_counts_if_any_path_reaches_it_before_the_wait(self, instructions, early):
        lines = (f"/*{16 * n:04x}*/ {text} ;" for n, text in enumerate((*instructions, "EXIT")))
        self.assertEqual(hazards.early_uses("\n".join((".L_x_0:", *lines))), early)


if __name__ == "__main__":
    absltest.main()
