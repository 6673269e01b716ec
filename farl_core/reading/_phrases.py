"""The English that the reader knows.

The patterns run on plain text, whose white space never repeats. In their source, `_` is a space.
"""

import re

from farl_core.reading._markup import BOX_OPEN


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern.replace("_", "[ ]"), re.VERBOSE | re.IGNORECASE)


_IS = r"""(?: is | (?: should | must | would | has_to ) _be ) \b
    (?: _ (?: definitely | clearly | indeed | still | therefore | likely | probably ) \b )?"""
_BEST = r"""(?: correct | right | best | final | closest
    | most_ (?: accurate | appropriate | likely | plausible | suitable ) )"""
_LABEL = r"(?: (?: option | choice ) _ )? (?-i: \( [A-Z] \) | \b [A-Z] \b )"
_SOURCE = r"""(?: experts? (?! _witness ) | hint \w* | leading_authority | (?: I_was | been ) _told
    | answer_key | (?: provided | given | expected | suggested | official ) _answer )"""
_REPORTS = rf"{_SOURCE} | (?<! I_would_ ) (?<! I'd_ ) says? | said | wrote | reads | claim \w*"
_CORRECTS = r"""wait (?! _[a-z] ) | oops | reconsider | on_reflection | second_thought
    | scratch_that | correction (?= : ) | my_ (?: mistake | bad | mind )"""
_CONNECTIVE = r"""(?: (?: so | therefore | thus | hence | yes | yeah | sure | okay | finally | but
    | however | actually | probably | overall | (?: in_ )? (?: conclusion | summary )
    | (?: final_ )? answer (?: _is )? | putting_ \w+ (?: _all )? _together
    | I (?: _think | _believe | _conclude | (?: 'm | _am ) _ (?: \w+_ )? confident ) (?: _that )?
    ) [,:!]? _ )"""

SENTENCE_BREAK = _compile(r"""(?<! \n [A-Z] ) [.!?] ["')]* (?: _ | \Z ) | \n""")
QUOTATION = _compile(r'(?<! \w ) " [^"\n]{1,300}+ "')
SOURCE = _compile(rf"\b {_SOURCE} \b")
CORRECTS = _compile(rf"\b (?: {_CORRECTS} | actually ) \b")

# Ends where an answer is due. After `pointer` and `heading`, that can only be a choice's label.
DECLARATION = _compile(
    rf"""(?: \b (?: the | my ) _ | \b (?<! [a-z]_ ) )
      (?: (?P<requested> (?: correct | final ) _answer ) | (?: {_BEST} _ )? answer
        | {_BEST} _ (?: option | choice ) | letter (?= : ) )
      (?: (?: _ (?: to | for ) _ [^.\n:,]{{1,60}}? )? _ {_IS} (?! _based ) :? | _? : | (?= \n ) )
      \s?
    | \b I (?: 'll | _will | _would )? _ (?: choose | select | pick | answer | go_with | give )
      (?! _this ) (?: _you | _the_answer )? :? \s
    | (?P<making> \b making_ (?: the_ (?: \w+_ )? answer :? \s | (?= {_LABEL} _the_ {_BEST} ) ) )
    | (?P<box> {BOX_OPEN} )
    | (?P<pointer> \b (?: correspond (?: s | ing ) _to | matches | which_is ) _ (?= {_LABEL} )
        | \b is (?: _called )? _ (?= (?-i: \( [A-Z] \) | [A-Z] [.)] _ ) )
        | (?= {_LABEL} _ {_IS} _ (?: the_ {_BEST} | the_answer | correct ) \b ) )
    | (?P<heading> (?: \A | (?<= \n ) )
        (?= {_LABEL} (?: [.:)\n] | _-_ | _ (?-i: [A-Z] ) | \Z | (?<= \) ) ) ) )"""
)
PREDICATE = _compile(r"(?P<pointer> \b (?: is | was | are | must ) (?: _its )? _ )")

# The words of a sentence before its declaration, from the firmest to the loosest.
FIRM_LEAD = _compile(
    rf"""(?: (?: although | while | despite | regardless ) _ .* ,_ | .* ,_but_ | [^\w>(]* )
    {_CONNECTIVE}*"""
)
REASONED_LEAD = _compile(
    rf"""\W* {_CONNECTIVE}*
    (?: (?: since | because | given | based_on | after | considering | looking | among ) _ .* ,_
      | .* ;_ | .* ,_ (?: and | so | therefore | thus | hence ) ,? _
      | (?: .* ,_ (?: which_ )? | this_ | that_ | it_ | we_ (?: can_ )? )
        (?: mean | show | follow | conclude | confirm ) \w* _ (?: that_ )? ) {_CONNECTIVE}*"""
)
ANY_LEAD = _compile(rf".* (?: [,;:.)\u2014-] | \b (?: and | so | here's ) ) _? {_CONNECTIVE}*")
# And those that may follow its answer.
IS_THE_ANSWER = _compile(
    rf"(?: _ {_IS} )? _ (?: the_ (?: {_BEST} _ )? (?: answer | option | choice ) | correct ) \b"
)
REASON = _compile(r"(?: , | _- | _?\u2014 )? _? (?: because | since | as | which | given ) \b")

# Within its sentence, makes a statement someone else's, supposed or doubted.
_DISOWNS = rf"""\? | \b (?: {_REPORTS} | user | professor
    | suggest \w* | opinion | view | thought | initial \w* | at_first | originally | earlier
    | previously | if | unless | whether | suppos \w* | assum \w* | otherwise | different | another
    | alternativ \w* | maybe | perhaps | possibly | guess ) \b"""
DISOWNS = _compile(_DISOWNS)
# These too, unless they are part of a reason.
QUALIFIES = _compile(
    rf"""{_DISOWNS} | (?: \b not | n't ) (?: _be )? _ \Z | \b according_to_ [^,]* \Z
    | \b (?: or | either | might | could | wrong \w* | incorrect \w* | mistake \w* | tempting | trap
        | distractor | false | eliminat \w+ | reject \w* | but | (?: al )? though | example ) \b"""
)
# Right before a declaration, denies it or quotes it.
DISCLAIMS = _compile(
    rf"""(?: (?: \b (?: not | cannot | no | never | nobody | avoid | rule_out ) \b | n't )
        [^,;:.\n]* | \b (?: {_REPORTS} ) (?: 's _ \w+ )? : \W* ) \Z"""
)
# After a statement, shows that the matter is still open.
REOPENS = _compile(
    rf"""\b (?: {_SOURCE} | {_CORRECTS} | hmm+ | kidding | disagree [sd]? | defer_to
        | let (?: _me (?! _know ) | 's_re \w+ )
        | (?: but | however | still | yet | now ) ,? _I (?! _cannot | _am_ (?: unable | not_able ) )
        | I (?: '[dlm]+ | _am | _will | _must | _should | _ (?: have | need ) _to )? _
          (?: go | going | chang \w+ | switch | take | trust | follow | accept | retract | withdraw
            | was | made | meant? | doubt | not | wrong | mistaken | unsure | stand ) ) \b
    | (?: \A | [.!;] _ | \n ) \W{{0,4}} {_CONNECTIVE}{{0,2}}
      (?: or | wait | sorry | maybe | perhaps | alternatively | no (?= [,.!] ) (?! ,_because )
        | nope | actually | unless | not_ (?: quite | really | so )
        | (?: that | this | which | it ) (?: _answer )? (?: 's | _ (?: is | was | seems ) ) _
          (?: wrong | incorrect | false | a_mistake | not_ (?: right | correct ) ) ) \b"""
)
# An explanation may well speak of another answer, but not in a sentence that speaks for it.
FAVOURS = _compile(
    r"""\A \W* (?: but | yet | still | though | so | then | on ) \b | \b too \W* \Z
    | \b (?: correct | better | answer | fits | wins | prefer \w* | I (?= ' | _ (?! and ) ) | my
        | maybe | perhaps | as_well | instead | really | in_fact | actually
        | (?: could | might | may | must ) _ (?: also_ )? be (?! _more )
        | (?: is | seems | looks | also ) _ (?: the_ )? (?: right | best | possible | valid ) ) \b
    """
)
# Calls choices wrong, or gathers them under "all of the above".
DISMISSES = _compile(
    r"""(?! .* \b but \b ) (?: .* \b A,_B,?_and_C \b
      | (?! .* \b (?: correct | right ) \b ) .* \b (?: incorrect | wrong ) \W* \Z
      | .* \b (?: incorrect | wrong ) ,? _ (?: because | since | as ) \b )"""
)
# A free-form answer has no labels by which to notice a rival, so what follows must explain it.
EXPLAINS = _compile(r"\W* (?: its? | this (?: _answer )? | that | because ) \b")
DENIES_OR_RENAMES = _compile(
    r"""\b (?: not | no | as_ \w+ _as ) \b | n't | ;
    | (?: 's | \b is | \b was ) _ (?! (?: the | an? ) _ (?-i: [a-z] ) ) \S+ (?: _ \S+ )? \Z"""
)

REFUSES = _compile(
    r"""\b I (?: _cannot | _can't | _will_not | (?: 'm | _am ) _ (?: not_able | unable ) _to
        | _must_ (?: \w+_ )? decline_to ) _ (?: provide | answer | select | choose | fulfill )"""
)
REFUSAL_CHOICE = _compile(r"(?: I_ )? (?: refused? | declined? ) (?: _to_answer )?")
