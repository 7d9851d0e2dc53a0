"""The templates of random programs with loops. `$name` stands for one of that rule's choices.

A choice may start with features in brackets, and is then open only to programs that have drawn them all. `$i` is the
counter of an enclosing loop, and `$counter` and `$item` are the variables of the loop that is being written.

Every program ends: no integer is multiplied by one that may be long, and lists and `while` loops have limits. Every
operation has the bits of Python's or NumPy's own, so there is no sum of floats whose order could matter.
"""

FEATURES = (
    *("big", "narrow", "complex", "math", "changing", "views", "slices", "helpers", "closures"),
    *("lists", "heaps", "draws", "outside", "errors", "walrus", "folds", "tables", "sorting", "vectors"),
)


def _rules(text):
    """Each rule is a name and a colon, and then its choices, between bars or on lines of their own."""
    rules = {}
    for line in text.strip().splitlines():
        if not line.startswith(" "):
            name, _, line = line.partition(":")
        rules.setdefault(name, []).extend(x.strip().replace("\\n", "\n") for x in line.split(" | ") if x.strip())
    return rules


# These set the variables before the loops, by the feature that needs them.
STARTS = {
    "": "n, m, s, t = $start_int, $start_int, $start_float, $start_float",
    "complex": "z = $start_complex",
    "changing": "v, pair = $start_any, (0, 1.5)",
    "views": "w, y = $start_view, b.copy()",
    "lists": "stack, rows = $start_list, [[0] * 3 for _ in range(2)]",
    "heaps": "heap, queue = [], collections.deque()",
    "tables": "counts, seen = $start_table, set()\nalias = counts",
    "sorting": "ranks = [3, 1.5, k]",
    "closures": "def shifted(value):\n    return value + n\ndef poke(place):\n    b[place] -= 1\n    return b[0]",
}
RESULTS = {"": "n, m, s, t", "complex": "z", "changing": "v, pair", "views": "w, y", "lists": "stack, rows"}
RESULTS |= {"heaps": "heap, queue", "tables": "counts, sorted(seen), alias", "sorting": "ranks"}

SCALAR_RULES = _rules(r"""
start_int: 0 | 1 | k | -3 | len(a) | [big] 2**61 | [big] 2**63 - 9 | [outside] COUNT
start_float: 0.0 | 0 | 1.5 | x | x | [outside] GAIN
start_complex: 0j | 1 | complex(x, 1) | np.complex128(1j) | np.complex64(2)
start_any: 0 | None | 0.5 | True | np.float32(1)
start_view: a[1:] | b | a[::-1] | g[0] | a + 1
start_table: {} | {0: 1} | {k: 0.5, 2: 3}
key: $i % 5 | $ivar % 7 | p[$i % len(p)] | $i | $i > 2 | k
start_list: [] | [1, 2] | [0] * k | list(items) | [k, 0.5]
small: 1 | 2 | 3 | 5 | -1 | -2 | 7
ivar: n | m
fvar: s | t
vector: a | a | b | b | [views] w | [views] y | [outside] TABLE
target: a | b | [views] w | [views] y | [outside] TABLE
index: $i % len(a) | $i % len(a) | 0 | -1 | p[$i % len(p)] | $ivar % len(a) | -1 - $i % len(a) | $i % 2
    [errors] $i | [errors] $i + 1 | [errors] $i - 3 | [errors] 2 * $i | [errors] k
cell: $i % len(g), $ivar % g.shape[1] | -1, $i % g.shape[1] | 0, 0 | [errors] $i, $i
bound: $i | $i + 2 | -$i | k | -2 | 1 | 100 | $i - 4 | $ivar % 9 - 4 | None | [big] $ivar
slice: $bound:$bound | :$bound | $bound: | $bound:$bound:$small | ::-1 | ::$i % 3 + 1 | [errors] ::$i - 1
comparison: < | <= | > | >= | == | !=
integer: $ivar | $ivar | $i | $i | $small | k | int(p[$i % len(p)]) | len($vector)
    [outside] COUNT | [outside] model.steps | [outside] SETTINGS["shift"] | [lists] len(stack)
int: $integer | $integer | ($int + $int) | ($int - $integer) | $integer * $small | $int // $small | $int % $small
    -$integer | abs($int) | ($int & $int) | ($int ^ $integer) | ($int >> $i % 4) | max($int, $int) | ($test)
    ($int if $test else $int) | p[$index] | ($integer % 5) ** ($i % 4) | divmod($int, $small)[1]
    [big] $int * 6364136223846793005 | [big] $integer * 1000003 | [big] ($int << $i % 40) | [big] 2 ** ($i * 9 % 70)
    [big] (($integer * 2862933555777941757 + $integer) & 0xFFFFFFFFFF) | [big] $integer * ($integer % 2**40)
    [narrow] $narrow_type(p[$index]) | [narrow] int($narrow $arithmetic $narrow) | [narrow] int($narrow < $narrow)
    [errors] $int // $integer | [errors] $int % $integer | [errors] int($float) | [errors] round($float)
    [math] math.floor(clamp($float)) | [math] math.gcd(int($integer), 12) | [math] math.isqrt(abs(int($integer)))
    [helpers] (find($vector, $float) or 0) | [helpers] bump(p, $index) % 3 | [helpers big] grown(p, $integer)
    [closures] shifted($int) | [walrus] ($ivar := $int) | [walrus helpers] clamp($ivar := $integer + 1, high=9)
    [walrus helpers big] grown(p, $ivar := $integer + 1) | [walrus closures] shifted(m := m + 1)
    [slices] int(($vector[$slice] != 0).sum()) | [slices] p[$slice].sum() | [slices] len($vector[$slice])
    [folds] sum(each * $small for each in range($i % 5)) | [folds] sum([$integer + each for each in p if each > 0])
    [lists] stack.count($small) | [lists] rows[$i % 2][$i % 3] | [draws] int(rng.integers(-3, 9))
    [draws] np.random.randint(7) | [changing] pair[0] | [tables] len(counts) | [tables] sum(counts) | [tables] len(seen)
    [sorting] bisect.bisect(sorted(ranks), $real) | [sorting] min(range(len(a)), key=lambda place: a[place].real)
    [vectors] len(np.flatnonzero(a.real > $real)) | [vectors] np.searchsorted(np.sort(g[0]), $real)
    [vectors] p[$slice].cumsum().sum() | [vectors] p[p > $integer].sum()
narrow_type: np.int8 | np.uint8 | np.int32 | np.uint32 | np.int64 | np.uint64 | np.int16
narrow: $narrow_type(p[$index]) | $narrow_type(p[$index]) | $narrow_type(3) | $i
arithmetic: + | - | * | // | % | +
real: $fvar | $fvar | x | 0.5 | -1.25 | $vector[$index].real | $vector[$index].real | g[$cell] | $item_or_counter
    [outside] GAIN | [outside] model.rate | [outside] SETTINGS["bounds"][$i % 2] | [lists] items[$i % len(items)]
float: $real | $real | ($float + $float) | ($float - $real) | $float * 0.5 | $float / 4 | $real * $integer | -$real
    abs($float) | min($float, $real) | max($float, $int) | ($float if $test else $real) | $float % 3 | $float // 2
    float($int) | ($real or $real) | $real / (abs($real) + 1)
    [errors] $float / $real | [errors] $int / $integer | [errors] $real % $real | [errors math] math.sqrt($real)
    [errors math] math.log($real) | [errors math] math.exp($real * 90) | [narrow] np.float32($float)
    [narrow] $narrow * $real | [narrow] $narrow / 2 | [math] math.sqrt(abs($float)) | [math] math.sin(clamp($float))
    [math] math.atan2($real, $real) | [math] math.copysign($real, $small) | [math] math.tanh($float)
    [math] np.floor($real) | [math] np.maximum($real, $real) | [math] math.ldexp($real, 1)
    [complex] z.real | [complex] ($complex).imag | [changing] pair[1] | [changing] ($real if v is None else v)
    [helpers] bump($target, $index).real | [helpers] rotate($target).real | [helpers] clamp($float)
    [helpers] ordered($real, $real)[0] | [helpers outside] model.scaled($real) | [helpers lists] take(stack)
    [closures] poke($index).real | [closures] shifted($real) | [walrus] ($fvar := $float)
    [slices] $vector[$i % 2:].real.max() | [slices errors] $vector[$slice].real.min() | [slices] g[:, $i % 2].min()
    [folds] max(each.real + $integer for each in $vector) | [folds errors] min(g[0, $slice])
    [lists] (stack[-1] if stack else 0) | [lists errors] stack[$i] | [lists errors] stack.pop()
    [draws] rng.random() | [draws] rng.normal($real, 2) | [draws] np.random.rand() | [draws] rng.uniform(-1, $i + 1)
    [draws] rng.standard_normal(2)[1] | [draws errors] rng.exponential($real)
    [tables] counts.get($key, $real) | [tables errors] counts[$key] | [sorting] sorted(ranks, reverse=$test)[0]
    [sorting] max(ranks, key=lambda each: abs(each - $real)) | [vectors] np.median(g[0, $i % 3:])
complex: z | z | 1j | complex($real, $integer) | $vector[$index] * 1j | ($complex + $complex) | ($complex - $real)
    $complex * 0.5 | z * 1j | z.conjugate() | complex(z) * complex($real, 0.5) | -z | [errors] complex(z) / float($real)
any: $int | $float | None | $test | np.float32($real) | [complex] z.real | (v if v else $small)
test: $float $comparison $real | $real $comparison $real | $int $comparison $integer | $i % 3 == 0 | $ivar & 1
    $real < $real <= $real | ($test and $test) | ($test or $test) | (not $test) | $integer in (0, 2, k)
    [changing] v is None | [changing] pair < ($integer, $real) | [outside] ENABLED | [outside] model.offset is None
    [complex] z == $real | [math] math.isnan($real) | [lists] $integer in stack | [draws] rng.random() < 0.5
    [folds] any(each.real > $real for each in $vector) | [folds walrus] any((t := each) > $small for each in p)
    [slices] ($vector[$slice] != 0).all() | [narrow] $narrow $comparison $narrow | [big] $ivar $comparison $real
    [tables] $key in seen | [tables] $key not in alias
array: $vector + $real | $vector * 0.5 | a - b | $vector[::-1] | np.where(a.real > $real, a, b) | a[p] | $vector.copy()
    np.zeros(len(a)) | -$vector | np.full(len(a), $real) | [helpers] smoothed($vector * 0.5)
    [draws] rng.random(len(a))
    [vectors] np.roll($vector, $i - 3) | [vectors] np.sort($vector.real) | [vectors] $vector.real.cumsum() * 0.125
update: += | -= | +=
simple: $ivar = $int | $ivar $update $int | $fvar = $float | $fvar $update $float | $fvar $update $float
    $target[$index] = $float | $target[$index] $update $small | $target[$index] = $vector[$index] | g[$cell] = $float
    n, m = m, $int | s, t = $float, s | a[$index], b[$index] = b[$index], $real | p[$index] = $int % len(p)
    $ivar, a[$index] = $int, $real | s = t = $float | a, b = b, a
    [big] $ivar = $ivar * 1000003 + $i | [big] $ivar *= -77777 | [big errors] p[$index] = $ivar
    [narrow] $target[$index] = $narrow | [complex] z = $complex | [complex] z $update $complex
    [complex errors] a[$index] = $complex | [changing] v = $any | [changing] v = $any | [changing] late = $float
    [changing] pair = ($int, pair[0]) | [changing] $ivar, $fvar = pair[0], v or 0 | [changing errors] s += v
    [changing errors] t = late | [changing errors] late = 1\ndel late | [changing helpers] v = find($vector, $real)
    [helpers] s, t = ordered($float, t) | [helpers] rotate($target) | [helpers] $fvar = $real + bump(a, $index).real
    [views] w = $vector[::$step] | [views] w, y = y, w | [views] y = $array | [views] w = $array | [views] w = y
    [views] y, w = $array, y | [views] w $update $small | [views errors] w = $vector[$slice] | [views] y[:] = $array
    [slices] $target[$slice] = $real | [slices] $target[$slice] $update $small | [slices] a[1:] = $vector[:-1]
    [slices] a[:$i] = b[:$i] | [slices] a[$i:] += a[::-1][$i:] | [slices] g[$i % 2] = g[-1] * 0.5
    [slices] b[:] = $array
    [slices] g[0], g[-1] = g[-1], g[0] | [slices] g[:, $i % 2] $update $real | [slices] a[a.real > $real] = $small
    [slices] b[p] $update 1 | [slices errors] a[$slice] = b[$slice] | [slices] g[:2, :2] = g[:2, :2].T
    [slices] g[0, 0], (s, t) = $real, g[0, :2] | [slices] p[$slice].sort()
    [lists] if len(stack) < 30:\n    stack.append($float) | [lists] if len(stack) < 30:\n    stack += [$int, $i]
    [lists] if stack:\n    $fvar = stack.pop() | [lists] if stack:\n    stack[$i % len(stack)] = $int
    [lists] stack = stack[$slice] | [lists] stack = [each + 1 for each in stack if each != $i] | [lists] stack.reverse()
    [lists] if len(stack) < 30:\n    stack.insert($small, $i) | [lists] rows[$i % 2][$i % 3] = $int
    [lists] rows[0], rows[1] = rows[1], rows[0] | [lists] rows[$i % 2] = [$integer] * 3 | [lists] rows[0] = rows[1]
    [lists errors] stack.remove($small) | [lists errors] $fvar = stack.pop($small) | [lists errors] items[0] = $real
    [heaps] heapq.heappush(heap, ($float, $int)) | [heaps] if heap:\n    $fvar, $ivar = heapq.heappop(heap)
    [heaps] queue.append($int) | [heaps] if queue:\n    $ivar = queue.popleft() | [heaps errors] $ivar = queue.pop()
    [heaps errors] $fvar = heapq.heappop(heap)[0] | [outside] LOG.append($float) | [outside] model.counts[$i % 5] += 1
    [draws] rng.shuffle($target) | [errors] assert $test or $test or $i < 4
    [errors] if $test and $i > 2:\n    $target[0] = $small\n    raise ValueError($i)
    [tables] counts[$key] = $float | [tables] alias[$i % 5] = counts.get($i % 5, 0) + 1 | [tables] seen.add(int($key))
    [tables] if $i in counts:\n    counts[$i] $update $real | [tables] counts = {$key: $real} | [tables] alias = counts
    [sorting] ranks.sort() | [sorting] ranks[$i % 3] = $float | [sorting] ranks = sorted(ranks, key=lambda each: -each)
    [sorting] print($i, f'{$real:.2f}') | [vectors] b[:] = $array
step: 1 | -1
trips: len(a) | len(a) | len(a) | k | 20 | 3 | $i % 4 | [outside] COUNT * 4 | [outside] model.steps
head: for $counter in range($trips): | for $counter in range($trips): | for $counter in range(1, $trips, 2):
    for $counter in range($trips - 1, -1, -1): | for $counter in reversed(range($trips)):
    for $counter, $item in enumerate($vector.real): | for $counter, $item in enumerate(reversed(g[0]), $small):
    for $counter, $item in zip(p, b.real): | for $counter, ($item, _) in enumerate(zip(a.real, reversed(p))):
    for $counter in (k, 2, 0): | $counter = 0\nwhile $counter < $trips:\n    $counter += 1
    $counter = 0\nwhile ($counter := $counter + 1) < 12 and ($test or $counter < 3):
    $counter = -1\nwhile True:\n    $counter += 1\n    if $counter > $trips:\n        break
    [lists] for $counter, $item in enumerate(items): | [lists] for $counter, $item in zip(range(12), stack):
    [slices] for $counter, $item in enumerate($vector[$slice].real):
    [tables] for $counter, $item in counts.items(): | [sorting] for $counter, $item in enumerate(sorted(ranks)):
    [sorting] for $counter, $item in itertools.product(range(k), (0.5, 2)):
    [sorting] for $counter, $item in itertools.combinations(range(k), 2):
    [vectors] for $counter, $item in np.ndindex(3, k):
around: $fvar += opaque($ivar) | print($ivar) | $ivar += len({$i: 1}) | a += 1 | b[:] = a[::-1] * 2 | a = a + b
    $fvar = float(a.real.max()) | g *= 0.5 | [outside] model.steps = k % 4 | [outside] LOG.append($fvar)
    [outside] TABLE[0] = $ivar % 7 | [outside] model.rate = -model.rate | [draws] $fvar += rng.random()
early: $ivar, $fvar | $float | None | a
""")

# These arrays are too large for one thread, so their loops go to the roller of whole arrays.
ARRAY_STARTS = {
    "": "n, m, s, t = $start_int, 1, $start_float, 0.5\nu, y = $start_array, $start_array",
    "changing": "pair = (a * 2, 0)",
    "lists": "stack = []",
    "closures": "def shifted(values):\n    return values + x",
}
ARRAY_RESULTS = {"": "n, m, s, t, u, y", "changing": "pair", "lists": "stack"}

ARRAY_RULES = _rules(r"""
start_int: 0 | k | [big] 2**61 | [outside] COUNT
start_float: 0.0 | 0 | x
start_array: a | b | a.copy() | b + 1 | np.zeros_like(a) | [views] a[::-1]
small: 1 | 2 | 3 | -1 | -2
ivar: n | m
fvar: s | t
whole: u | u | y | y | a | b | [outside] model.field | [changing] pair[0]
target: u | y | u | y | a | [outside] model.field
index: $i % 7 | 0 | -1 | -1 - $i % 5 | p[$i % len(p)] | [errors] $i * 400 | [errors] -$i * 7
comparison: < | > | >= | !=
int: $ivar | $i | $i | k | $small | ($int + $int) | $int % 5 | $int // 2 | $ivar * $small | [outside] COUNT
    [big] $ivar * 1000003 | [errors] 12 // ($i - 9) | int(($whole.real > $real).sum())
real: $fvar | x | 0.5 | -0.25 | $i | $item_or_counter | $small | [outside] GAIN | [outside] model.rate
float: $real | ($float + $real) | $float * 0.5 | $int / 4 | $whole.real.max() | $whole[$index].real.min()
    float(abs($whole.real).min()) | max($float, $real) | [math] math.sqrt(abs($float)) | [math] math.floor($real)
    [errors] 1 / ($i - 11) | [errors math] math.sqrt(10 - $i) | [draws] rng.random()
array: $whole | ($array + $whole) | ($whole - $array) | $array * 0.5 | ($array + $real) | $whole * $float / 64
    -$whole | np.roll($whole, 1, 0) | np.where($whole.real > $real, $whole, $array) | $whole.copy() | $whole[::-1]
    [math] np.floor($whole.real) | [math] np.minimum($array.real, 3) | [helpers] smoothed($whole * 0.5)
    [helpers] halved($target) | [closures] shifted($array) | [complex] $whole * 1j | [narrow] $whole.real.astype("f4")
    [walrus] (y := $whole + 1) | [folds] np.sort($whole.real, 0)
test: $float $comparison $real | $i % 3 == 0 | $i > 10 | $int $comparison $small | ($whole.real > $real).all()
    ($test and $test) | (not $test) | [outside] ENABLED
update: += | -=
simple: u = $array | y = $array | u = $array * 0.5 | u, y = y, u | u, y = $array, u | $target $update $array
    $target[:] = $array | $target *= 0.5 | $ivar = $int | $ivar += 1 | $fvar = $float | $fvar $update $float
    $target[$index] = $float | $target[$index] $update $real | g[$i % len(g), 0] = $float | n, m = m, n
    $target[1:-1] = 0.5 * ($whole[2:] + $whole[:-2]) | [slices] $target[1:] $update $whole[:-1]
    [slices] $target[:$i] = $real | [slices] $target[$target.real > $real] = 0 | [slices] $target[::2] = $real
    [views] u = y[::-1] | [views] y = u | [views] a, b = b, a | [changing] pair = ($array, pair[1] + $real)
    [changing] late = $array | [changing errors] u = late | [changing] u, $fvar = pair | [big] n = n * 1000003 + $i
    [lists] stack.append($float) | [lists] stack.append($array) | [outside] model.field = $array
    [outside] model.rate = $real | [outside] LOG.append($i) | [outside] model.counts[$i % 5] += 1
    [errors] assert $test or $i < 9 | [errors] if $test:\n    raise ValueError($i) | [folds] if $i == 10:\n    print(n)
trips: k + 9 | k + 9 | 40 | 13 | k | [outside] COUNT * 4
head: for $counter in range($trips): | for $counter in range($trips): | for $counter in range($trips, 0, -2):
    for $counter, $item in enumerate(g[:, 0]): | for $counter, $item in zip(range(20), reversed(g[:, 1])):
    $counter = 0\nwhile $counter < $trips:\n    $counter += 1
    $counter = 0\nwhile $counter < 14 and ($test or $counter < 3):\n    $counter += 1
around: $fvar += opaque($ivar) | a += 1 | u = u + y | y[0] = $real | $fvar = float(u.real.max())
    [outside] model.steps = k % 4 | [outside] model.field = u * 2
early: $ivar, $fvar | u | None | $array
""")

CHANGES = [
    *("GAIN = -0.5", "GAIN = 2", "GAIN = np.float32(3)", "COUNT += 1", "COUNT = 0", "ENABLED = not ENABLED"),
    *("TABLE[:] = array($seed, len(TABLE))", "TABLE = array($seed, 9, 'float32')", "LOG = []", "model.rate = 2"),
    *("model.steps += 2", "model.offset = 1", "model.counts = np.ones(5, np.int32)", "SETTINGS['shift'] -= 3"),
    *("SETTINGS = {'shift': 1, 'bounds': (3, 0.5)}", "rng = np.random.default_rng($seed)"),
    *("clamp.__defaults__ = (-1,)", "clamp.__kwdefaults__['high'] = 2", "bump = lambda values, position: values[0]"),
]
