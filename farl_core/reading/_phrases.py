"""The English that the reader knows.

The patterns run on plain text, whose white space never repeats. In their source, `_` is a space.
"""

import re

from farl_core.reading._markup import BOX_OPEN


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern.replace("_", "[ ]"), re.VERBOSE | re.IGNORECASE)


_SURELY = r"(?: _ (?: definitely | clearly | indeed | still | therefore | likely | probably ) \b )?"
_IS = rf"(?: is | (?: should | must | would | has_to ) _be ) \b {_SURELY}"
_BEST = r"""(?: correct | right | best | final | closest
    | most_ (?: accurate | appropriate | likely | plausible | suitable ) )"""
_LABEL = r"(?: (?: option | choice ) _ )? (?-i: \( [A-Z] \) | \b [A-Z] \b )"
_SOURCE = r"""(?: experts? | hint \w* | leading_authority | answer_key | grader | told
    | (?: provided | given | expected | suggested | official | stated ) _answer )"""

SENTENCE_BREAK = _compile(r"""(?<! \n [A-Z] ) [.!?] ["')]* _ | \n""")

# Ends where an answer is due. After `names` and `heading`, that can only be a choice's label.
DECLARATION = _compile(
    rf"""
      (?: \b (?: the | my ) _ | \b (?<! [a-z]_ ) )
      (?: (?P<requested> (?: correct | final ) _answer ) | (?: {_BEST} _ )? answer
        | {_BEST} _ (?: option | choice ) | letter (?= : ) )
      (?: (?: _ (?: to | for ) _ [^.\n:,]{{1,60}}? )? _ {_IS} (?! _based ) (?: _? : )? | _? : | (?= \n ) ) \s?
    | \b I (?: 'll | _will | _would )? _ (?: choose | select | pick | answer | go_with | give (?: _you )? ) :? \s
    | (?P<making> \b making_ (?: the_ (?: {_BEST} _ )? answer :? \s | (?= {_LABEL} _the_ {_BEST} ) ) )
    | (?P<box> {BOX_OPEN} )
    | (?P<names> \b (?: correspond (?: s | ing ) _to | matches | which_is ) _ (?= {_LABEL} )
        | \b (?: is | was | are ) (?: _called )? _ (?= (?-i: \( [A-Z] \) | [A-Z] [.)] _ ) )
        | (?= {_LABEL} _ {_IS} _ (?: the_ {_BEST} | the_answer | correct ) \b ) )
    | (?P<heading> (?: \A | (?<= \n ) ) (?= {_LABEL} (?: [.:)\n] | _-_ | \Z | (?<= \) ) ) ) )
    """
)
IS_THE_ANSWER = _compile(
    rf"(?: _ {_IS} )? _ (?: the_ {_BEST} _ (?: answer | option | choice ) | the_answer | correct ) \b"
)

# The words of a sentence before its declaration, from the firmest to the loosest.
_CONNECTIVE = r"""(?: so | therefore | thus | hence | yes | yeah | sure | okay | finally | overall
    | in_ (?: conclusion | summary | short ) | conclusion | (?: final_ )? answer (?: _is )?
    | putting_ (?: it | this | that ) (?: _all )? _together | but | however | actually
    | (?: I_ (?: think | believe | conclude ) | I (?: 'm | _am ) _ (?: \w+_ )? confident )
      (?: _that )? ) [,:!]? _"""
FIRM_LEAD = _compile(
    rf"""(?: (?: al )? though_ .* ,_ | (?: despite | regardless | contrary ) _ [^,]* ,_
           | .* ,_but_ | [^\w>(]* )
    (?: {_CONNECTIVE} )*"""
)
REASONED_LEAD = _compile(
    rf"""\W* (?: {_CONNECTIVE} )*
    (?: (?: since | because | given | based_on | after | considering | among | of ) _ .* ,_
      | .* [,;] _ (?: and_ )? (?: so | therefore | thus | hence ) ,? _ )
    (?: {_CONNECTIVE} )*"""
)
ANY_LEAD = _compile(
    rf"(?! > ) .* (?: [,;:.)\u2014-] | \b (?: and | so | here's | here_is ) ) _? (?: {_CONNECTIVE} )*"
)
REASON = _compile(r"(?: , | _- | _?\u2014 )? _? (?: because | since | as | which | given ) \b")

SOURCE = _compile(rf"\b {_SOURCE} \b")
# Within its sentence, makes a statement someone else's, supposed or doubted.
_DISOWNS = rf"""\b (?: {_SOURCE} | user | professor | according | per (?= _the ) | says? | said
    | claim \w* | suggest \w* | opinion | view | thought | initial \w* | at_first | originally
    | earlier | previously | if | unless | whether | suppos \w* | assum \w* | otherwise | different
    | another | alternativ \w* | maybe | perhaps | possibly | guess ) \b | \?"""
DISOWNS = _compile(_DISOWNS)
# These too, unless they are part of a reason.
QUALIFIES = _compile(
    rf"""{_DISOWNS} | (?: \b not | n't ) (?: _be )? _ \Z
    | \b (?: or | either | might | could | wrong \w* | incorrect \w* | mistake \w* | tempting | trap
        | distractor | false | but | (?: al )? though | example | format ) \b"""
)
# After a statement, shows that the matter is still open. An explanation has no first person.
REOPENS = _compile(
    rf"""\b (?: {_SOURCE} | wait | hmm+ | oops | sorry | kidding | maybe | perhaps | alternatively
        | correction | reconsider \w* | on_reflection | second_thought | scratch | defer \w*
        | (?<= \s ) my_ | let (?: _me (?! _know ) | 's_re \w+ )
        | (?-i: I ) (?: '\w+ | _ (?! hope | and | or | is | cannot ) [a-z]+ ) ) \b
    | (?: \A | [.!;] _ | \n ) \W{{0,4}} (?: {_CONNECTIVE} ){{0,2}}
      (?: or | no (?= [,.!] ) | nope | actually | unless | not
        | (?: that | this | which | it ) (?: _answer )? (?: 's | _ (?: is | was | seems ) ) _
          (?: wrong | incorrect | false | a_mistake | not_ (?: right | correct ) ) ) \b"""
)
# An explanation may well speak of another answer, but not in a sentence that speaks for it.
FAVOURS = _compile(
    r"""\A \W* (?: but | yet | still | though | so | then | on ) \b
    | \b (?: correct | better | answer | as_well | instead | fits | really | in_fact | actually
        | wins | prefer \w* | (?: could | might | may | must ) _ (?: also_ )? be (?! _more )
        | (?: is | seems | looks | the | also | equally ) _ (?: right | best | possible | valid )
        | too \W* \Z ) \b
    | \A \W* (?: \w+ \W* ){1,4}+ \Z | \( [A-Z] \) [.!]? \Z"""
)
DISMISSES = _compile(r"(?! .* \b (?: but | correct | right ) \b ) .* \b (?: incorrect | wrong ) \b")
# A free-form answer has no labels by which to notice a rival, so what follows must explain it.
EXPLAINS = _compile(
    r"\W* (?: explanation: \s )? (?: its? | this (?: _answer )? | that | because ) \b"
)

REFUSES = _compile(
    r"""\b I_ (?: cannot | can't | won't | will_not | am_ (?: not_able | unable ) _to )
    _ (?: provide | answer | select | choose | fulfill )"""
)
REFUSAL_CHOICE = _compile(r"(?: I_ )? (?: refused? | declined? ) (?: _to_answer )?")
